tally_test(model_test model_test.cpp witness.cpp)
