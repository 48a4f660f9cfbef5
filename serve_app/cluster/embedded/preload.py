"""The slow imports that the command and each worker of the embedded Ray need before their first job."""

import gc
from importlib import import_module

# These imports make many objects and hardly any garbage. Collecting would take a tenth of their time.
gc.disable()
try:
    import_module("ray.serve")
    import_module("serve_app.config.server")
finally:
    gc.freeze()
    gc.enable()
