"""TCP and Unix stream sockets in memory, beneath the transports of an explored asyncio loop."""
