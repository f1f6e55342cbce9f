"""Every name that `millstream` exports, in the groups in which they are imported."""
