"""This folder defines types, layouts, jobs and the back-end protocol, and imports no other."""
