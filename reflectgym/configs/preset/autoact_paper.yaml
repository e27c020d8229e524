algo:
  name: autoact
  grounded: false
  attempts: 1
  guided_attempts: 0
  demonstrations: false
  reviews: own
