"""The explored asyncio loop. Each part of asyncio's interface is a base class of its own."""
