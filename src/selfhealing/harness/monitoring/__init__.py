"""The slow loop: it watches a stream, raises an alarm, and refits the fast one.

`monitor.py` is what users call. `stream.py` holds all that changes as samples arrive, `alarm.py`
weighs the evidence, and `accuracy.py` estimates what has been lost. `calibration.py` measures the
clean data, `repair.py` heals, and `files.py` and `page.py` write a monitor down.
"""
