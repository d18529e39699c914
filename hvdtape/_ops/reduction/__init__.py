"""The one reducer: a plan of buckets, then a codec, then the exchange."""
