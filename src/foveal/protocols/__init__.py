"""The APIs without HTTP: from bodies to requests, and from outputs to replies.

Each API has a folder, and the files here are what they share.
"""
