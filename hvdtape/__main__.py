import sys

from hvdtape._cli import main

sys.exit(main())
