"""Traces: recording, file formats, analysis and the viewer."""
