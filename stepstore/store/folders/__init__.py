"""Where bytes live: on a local disk, in S3, on a web server, on the Hub or in a zip file."""
