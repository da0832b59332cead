"""Sizes beyond which a call is a mistake, and is refused before any work."""

RESULT_BYTES = 2**38
OUTPUT_SIDE = 2**15  # bins per axis of an RoI operator
COORDINATE = 2**24  # the last whole number up to which float32 tells pixels apart
SAMPLES = 1024
WINDOW = 2**20  # span, stride and padding, unless the axis itself is longer
BOXES = 2**30
POINTS = 2**30  # that one head samples, and its pixels
LIST_DEPTH = 8
ROW = 16  # more numbers than any box has
LIST_OF_LONG_ROWS = 2**16  # numbers; a smaller one is read, to be refused for its shape
RANGE = 2**24
