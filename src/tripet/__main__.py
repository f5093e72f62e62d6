import sys

from tripet.cli import main

sys.exit(main())
