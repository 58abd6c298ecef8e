"""`clearspan ui`, the console: a read-only web application in a process of its own.

It is a client of the debug API or of a state folder, as the CLI is. Each page is a function in
`pages/` from a `Visit` to a `View`, and all of a view's state is in its URL. `application.py`
routes to them, `access.py` guards them, and `layout.py` puts the navigation around them.

Pages are drawn here, and not in the browser. The scripts in `static/` only refresh the live parts,
switch the theme and select a region of the heat map.
"""
