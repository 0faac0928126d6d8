import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TENSORKILN_CACHE_BYTES"] = "0"  # the tests of the cache turn it on, in folders of their own
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")  # compiles faster
