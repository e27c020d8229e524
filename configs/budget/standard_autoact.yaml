# @package _global_
defaults:
  - standard_fireact
