package bench

import (
	"encoding/xml"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTargetsAreCutFromTheTableAlone(t *testing.T) {
	require.Equal(t, "A machine.\n\n| Row | Ratio |\n|---|--:|\n| x | 2.00x |\n",
		WithoutTargets("A machine.\n\n| Row | Ratio | Target | Outcome |\n|---|--:|--:|---|\n| x | 2.00x | | |\n"))
}

func TestWinsRunRightAndLossesLeft(t *testing.T) {
	type rect struct {
		X     float64 `xml:"x,attr"`
		Width string  `xml:"width,attr"`
	}
	var picture struct {
		Rects []rect `xml:"rect"`
	}
	require.NoError(t, xml.Unmarshal([]byte(RatioChart("", []Bar{{"win", 8}, {"loss", 0.25}})), &picture))
	require.Equal(t, []rect{{442, "258.0"}, {270, "172.0"}}, picture.Rects[1:])
}
