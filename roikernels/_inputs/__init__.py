"""This folder reads and checks arrays, boxes and options, so that no back end has to."""
