"""Runs the command line as `python -m lora_serve`."""

import sys

from lora_serve.cli import main

sys.exit(main())
