import signal
import sys

from benchmarks.isolation.measure import main

signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
sys.exit(main())
