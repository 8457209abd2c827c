"""A user's own network: a factory that is named as `module:factory`, or by an entry point."""
