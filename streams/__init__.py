"""Streams, tasks, events, scopes, the ordering core and the bridge to the event loop."""
