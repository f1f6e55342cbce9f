"""Recording a running program, and turning the records into a timeline."""
