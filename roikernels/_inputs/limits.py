"""A call beyond these sizes is a mistake, and is refused before any work."""

import math

RESULT_BYTES = 2**38
OUTPUT_SIDE = 2**15  # An RoI operator has at most this many bins along an axis.
COORDINATE = 2**24  # Up to here float32 can tell pixels apart.
ANGLE = 4 * math.pi  # A larger one gets only a warning, since it is probably in degrees.
SAMPLES = 1024
WINDOW = 2**20  # This bounds span, stride and padding, unless the axis itself is longer.
BOXES = 2**30
POINTS = 2**30  # This bounds the points that one head samples, and its pixels.
LIST_DEPTH = 8
ROW = 16  # No box has this many numbers.
# A list with fewer numbers is read first, and then refused for its shape.
LIST_OF_LONG_ROWS = 2**16
RANGE = 2**24
