"""A function as a task: its arguments on their way in, and its result on its way out."""
