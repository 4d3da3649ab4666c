"""What lets other libraries' learners run as algorithms: scikit-learn's and DomainBed's."""
