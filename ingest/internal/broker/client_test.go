package broker

import (
	"testing"

	"go.uber.org/goleak"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func configOf(k *Topic) Config { return Config{Brokers: k.Brokers, Topic: k.Name} }

// openClient returns a client that is closed after the test.
func openClient(t *testing.T, config Config) *Client {
	c := Must(NewClient(config))
	t.Cleanup(c.Close)
	return c
}
