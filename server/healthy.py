"""healthy.py URL [CA.crt]: fail unless URL answers. The images have no curl."""

import ssl
import sys
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

url, *authority = sys.argv[1:]
trust = ssl.create_default_context(cafile=authority[0] if authority else None)
build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open(url, timeout=5)
