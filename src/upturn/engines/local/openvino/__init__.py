"""The int8 engine for x86 processors."""
