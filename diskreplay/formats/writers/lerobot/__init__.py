"""LeRobot v3 and v2.1: rows in Parquet files, cameras in videos or in the rows, and a folder of metadata.

`outline` decides what each field becomes, `writing` writes episode by episode through `features` and `annotations`,
`layouts` knows where each version keeps things, and `side_files` adds what lies beside the data.
"""
