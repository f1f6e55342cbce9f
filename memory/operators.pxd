# It has no C types. Compiled, an operator makes no frame for `sites.caller` to step over.
