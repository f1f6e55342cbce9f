"""Races, what happens before what, and deadlocks."""
