"""From compiled kernels to a `Program`, on a GPU or in the simulator.

Host code runs in the interpreter's machinery (`host`), and each buffer that a kernel takes gets a
mirror on the device (`mirrors`). A call whose launches depend only on its arguments' shapes is
recorded, and later calls replay it as one graph (`program`). All this is the same for both devices.
"""
