import sys

from lora_serve.cli import main

sys.exit(main())
