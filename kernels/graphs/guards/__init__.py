"""Telling whether a function would do again just what it did when it was recorded.

Before a recording, `walk` goes through all that the function can reach. It follows the `vocabulary`
of names that `code` finds in the bytecode, and stops where `trust` says that it may. It leaves a
list of `watches`, which each call checks.
"""
