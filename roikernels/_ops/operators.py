"""These tables hold every operator's record, by name."""

from roikernels._ops import attention, crops, overlaps
from roikernels._ops.adaptive import ADAPTIVE_AVG_POOL, ADAPTIVE_MAX_POOL
from roikernels._ops.align import PSROI_ALIGN, ROI_ALIGN
from roikernels._ops.convolution import DEFORMABLE_CONV2D
from roikernels._ops.multiscale import MULTISCALE_ROI_ALIGN
from roikernels._ops.perspective import ROI_PERSPECTIVE_TRANSFORM
from roikernels._ops.prroi import PRROI_POOL
from roikernels._ops.psroi import DEFORMABLE_PSROI_POOL, PSROI_POOL
from roikernels._ops.record import ArrayOperator, Record
from roikernels._ops.roi_pool import ROI_POOL
from roikernels._ops.rotated import ROI_ALIGN_ROTATED
from roikernels._ops.sliding import AVG_POOL, MAX_POOL

OPERATORS = {  # These pool a map.
    operator.name: operator
    for operator in (
        PSROI_POOL,
        DEFORMABLE_PSROI_POOL,
        PRROI_POOL,
        ROI_PERSPECTIVE_TRANSFORM,
        ROI_ALIGN,
        PSROI_ALIGN,
        ROI_POOL,
        ROI_ALIGN_ROTATED,
        MULTISCALE_ROI_ALIGN,
        MAX_POOL,
        AVG_POOL,
        ADAPTIVE_MAX_POOL,
        ADAPTIVE_AVG_POOL,
    )
}
ARRAY_OPERATORS: dict[str, ArrayOperator] = {
    operator.name: operator
    for operator in (*attention.RECORDS, DEFORMABLE_CONV2D, *overlaps.RECORDS, *crops.RECORDS)
}
RECORDS: dict[str, Record] = {**OPERATORS, **ARRAY_OPERATORS}
