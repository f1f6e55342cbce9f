"""Running an optimised recording on a call's buffers."""
