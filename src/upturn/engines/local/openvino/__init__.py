"""The int8 engine for x86 processors."""

import os

# Importing openvino reports usage to Intel unless this is set first.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
