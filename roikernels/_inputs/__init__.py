"""The one door for arrays, boxes and options: nothing behind it validates."""
