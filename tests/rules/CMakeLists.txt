zerocore_add_test(rules
  SOURCES muon_test.cpp lamb_test.cpp per_group_test.cpp average_test.cpp schedule_test.cpp own_rules_test.cpp
          products_test.cpp
  LIBRARIES zerocore::muon LABELS memory)
target_include_directories(rules_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
