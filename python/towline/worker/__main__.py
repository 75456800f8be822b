import sys

from towline.worker.supervisor import main

sys.exit(main())
