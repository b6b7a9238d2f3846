"""Measures what each Ray call adds to host memory. Each module uses only those after it.

watch            the thread and its schedule
movers           which workers to sample
followed_worker  one worker's size, with its children's
call_log         that worker's calls, from those sizes and from its agent or its titles
"""
