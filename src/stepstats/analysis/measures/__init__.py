"""The one definition of each measure that several questions share."""
