"""Does a classifier stay fair and accurate on a domain that it never saw?"""
