"""Implementations of the operations. `dispatch` selects the reference kernel or a tuned one."""
