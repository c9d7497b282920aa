"""``LeaveOneOutELBO``, with enumeration and subsampling."""
