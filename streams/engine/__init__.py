"""The task record, lanes, work and the engine. Nothing outside creates, moves or ends a task."""
