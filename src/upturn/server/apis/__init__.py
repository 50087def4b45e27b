"""The APIs that clients speak. Each is translated to chat, and from chat's chunks."""
