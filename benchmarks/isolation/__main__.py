import sys

from benchmarks.isolation.measure import main

sys.exit(main())
