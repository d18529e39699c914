"""The collectives that users call, with the reducer and the codecs below them."""
