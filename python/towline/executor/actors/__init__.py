"""Objects that live in processes of their own. docs/actors.md is the manual."""
