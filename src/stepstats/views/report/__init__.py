"""The HTML report. Python computes all that it shows; the page, built from web/, only draws."""
