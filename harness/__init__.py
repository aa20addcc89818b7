"""The harness: all that runs inside the target's interpreter. It needs only Python 3.7, NumPy and TensorFlow.

The *controller* is the fuzzcrash process outside, and a *lane* is one of its parallel workers. A *fork server*
(`server.py`) imports TensorFlow once, and forks a *child* (`child.py`) whenever a lane needs a fresh process. The child
writes each result on the *board* (`protocol.py`), which is shared memory that outlives a crash.

The *shim* (`native/`) is a preloaded C library that reports faults, guards allocations and measures coverage. The *dry
driver* (`dry/`) is another, which stands in for CUDA on a machine with no GPU. `tf/` holds the modules that know
TensorFlow's own API.
"""
