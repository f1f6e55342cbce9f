"""A service that streams text from a language model to many clients at once."""
