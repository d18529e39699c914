"""The job, its communicators, and the backends that carry their messages."""
